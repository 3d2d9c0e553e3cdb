"""scikit-learn estimators: the recipe for tables, and replacements for its own perceptrons."""

import dunnock._namespace  # noqa: F401  The models that they give must pickle under public paths.
from dunnock.system.extras import optional
from dunnock.system.pickling import publish

optional("sklearn", extra="sklearn")

from dunnock.sklearn.conversion import register_converters  # noqa: E402
from dunnock.sklearn.estimators import MLPClassifier, MLPRegressor  # noqa: E402
from dunnock.sklearn.perceptron import Momentum  # noqa: E402
from dunnock.sklearn.solvers import Stochastic  # noqa: E402
from dunnock.sklearn.tabular import TableClassifier, TableRegressor  # noqa: E402

__all__ = ["MLPClassifier", "MLPRegressor", "TableClassifier", "TableRegressor"]

publish(__name__, globals(), Momentum, Stochastic)
register_converters()
