from .decoding import Verbalization as Verbalization
from .decoding import verbalize as verbalize
from .evaluation import evaluate as evaluate
from .prefixes import import_prefix as import_prefix
from .prefixes import list_prefixes as list_prefixes
from .training import train as train
