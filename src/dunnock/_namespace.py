"""The contents of `dunnock` at run time: its public names, and private ones that pickles name."""

import dunnock._public as public
from dunnock.data.lazy_rows import LazyRows
from dunnock.formats.objects.report import ExportReport
from dunnock.model.model import _unpickle
from dunnock.model.pretrained import Pretrained
from dunnock.model.summary import Text
from dunnock.ops.control import SampleError
from dunnock.runtime.profile import KernelTime, Profile
from dunnock.system.pickling import publish
from dunnock.training.diagnostics.inspection import Inspection, Statistics
from dunnock.training.diagnostics.not_finite import NotFiniteError
from dunnock.training.stepper import EmptyBatchError

_RESULTS = ExportReport, Inspection, KernelTime, Profile, Statistics, Text
_ERRORS = EmptyBatchError, NotFiniteError, SampleError
_PICKLED = _unpickle, LazyRows, Pretrained, *_RESULTS, *_ERRORS
_PUBLIC = {name: value for name, value in vars(public).items() if not name.startswith("_")}

NAMES = {"__all__": sorted(_PUBLIC)} | _PUBLIC
PRIVATE_NAMES = {value.__name__: value for value in _PICKLED}

publish("dunnock", NAMES, *_PICKLED)
