from .files import Lens as Lens
from .files import add_lens as add_lens
from .files import list_lenses as list_lenses
from .files import load_lens as load_lens
from .fitting import fit as fit
from .heatmaps import save_with_maps as save_with_maps
from .reading import read as read
from .wordspan import span as span
