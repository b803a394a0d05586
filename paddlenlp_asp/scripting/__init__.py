"""The parts of the example scripts, for those who copy them. The names imported here are public."""

import warnings

from ..errors import require_paddle, short_errors

require_paddle()
# Importing Paddle warns of what only builders of extensions need to know.
warnings.filterwarnings("ignore", message="No ccache found|Setuptools is replacing distutils")

# These imports take seconds, in which Ctrl-C must work too.
with short_errors():
    from ..config import flag
    from ..data.labels import Example, read_labelled_dataset, read_labelled_files, read_tagged_files
    from ..integrations.paddlenlp.run_folder import (
        check_same_inputs,
        check_same_model,
        checkpoint_to_resume,
        claim_output_dir,
    )
    from ..models.config import load_config, longest_input, new_model
    from ..models.tokenizer import copy_tokenizer, load_tokenizer
    from ..tasks.encoding import shortened
    from ..tasks.modules import Modules
    from .arguments import check_command_line, is_set, parse_arguments
    from .classification import Classifier, ClassifierArguments, FinetuningArguments, ScoreAroundPruning
    from .corpus import Corpus
    from .heads import load_classifier, load_tagger
    from .instruction_tuning import ChatModel, InstructionArguments, TuningArguments
    from .language_model import LanguageModelTrainer
    from .launch import model_to_evaluate, report_sparsity, running, set_up
    from .problems import entity_f1
