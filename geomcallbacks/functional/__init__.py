"""Tensors in, numbers out. Nothing here needs a model or Lightning."""

from geomcallbacks.notes import NoteKind

from .accuracy import accuracy, chance_level
from .anisotropy import condition_number, isotropy, top_direction_share
from .attention import prefix_matching, previous_token, repeated_tokens
from .cka import cka
from .estimate import Estimate
from .landscape.gradients import gradient_covariance_rank, gradient_rank
from .landscape.hessian import Eigenspectrum, hessian_spectrum
from .landscape.learning_coefficient import LearningCoefficient, llc
from .lidar import lidar
from .pga import Agreement, Alignment, readout_agreement, subspace_pga
from .power_law import PowerLawFit, alpha_req, fit_power_law
from .probes.linear import probe_accuracy, probe_r2
from .probes.neighbours import knn_accuracy
from .rank import rankme, top_down_score
from .readout import random_subspaces
from .spectrum import Spectrum, spectrum_of
from .spread import spread

__all__ = [
    "Agreement",
    "Alignment",
    "Eigenspectrum",
    "Estimate",
    "LearningCoefficient",
    "NoteKind",
    "PowerLawFit",
    "Spectrum",
    "accuracy",
    "alpha_req",
    "chance_level",
    "cka",
    "condition_number",
    "fit_power_law",
    "gradient_covariance_rank",
    "gradient_rank",
    "hessian_spectrum",
    "isotropy",
    "knn_accuracy",
    "lidar",
    "llc",
    "prefix_matching",
    "previous_token",
    "probe_accuracy",
    "probe_r2",
    "random_subspaces",
    "rankme",
    "readout_agreement",
    "repeated_tokens",
    "spectrum_of",
    "spread",
    "subspace_pga",
    "top_direction_share",
    "top_down_score",
]
