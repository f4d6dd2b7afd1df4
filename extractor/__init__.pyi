from .backbone import Backbone as Backbone
from .checkpoint import model_recipe as model_recipe
from .encoder import Encoder as Encoder
from .job import extract as extract
from .job import plan_extraction as plan_extraction
