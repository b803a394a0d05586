"""What ties the package to a training framework. There is one folder for each."""
