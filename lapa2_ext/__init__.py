"""Length-aware prefix attention (LaPA²) for Hugging Face models.

`__init__.pyi` lists the public names. Each loads at its first use, so importing the package loads
neither torch nor transformers.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
