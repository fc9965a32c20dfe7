# TRANSITIONAL
from torchtitan.utils.store import is_sharing as is_sharing
from torchtitan.utils.store import once as once
from torchtitan.utils.store import once_each as once_each
