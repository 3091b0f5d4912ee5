"""The names that programs import from train.py, and that are defined elsewhere."""

from checkpoint import CheckpointError
from model import ModelConfig, hash32
from support.data import Data, Tokens, shuffled
from support.errors import RunError, one_line_errors, user_errors
from support.files import list_files
from support.flags import Config, Parser, parse_flags
from support.hardware import start_mesh
from support.plan import prepare
from support.tokenizer import Tokenizer

__all__ = [
    "CheckpointError",
    "Config",
    "Data",
    "ModelConfig",
    "Parser",
    "RunError",
    "Tokenizer",
    "Tokens",
    "hash32",
    "list_files",
    "one_line_errors",
    "parse_flags",
    "prepare",
    "shuffled",
    "start_mesh",
    "user_errors",
]
