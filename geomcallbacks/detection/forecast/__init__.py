"""Whether a metric will reach its target: the features, the model, its fit and its backtest."""

from .model import Forecaster
from .prediction import FIELDS, Forecast, forecast_key

__all__ = ["FIELDS", "Forecast", "Forecaster", "forecast_key"]
