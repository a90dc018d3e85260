
import _torch_variants_ops  # added by torch-ext-build
from . import _torch_hook  # added by torch-ext-build
