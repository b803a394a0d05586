"""Every patch of Paddle or PaddleNLP and every use of their private names, one subject a file."""
