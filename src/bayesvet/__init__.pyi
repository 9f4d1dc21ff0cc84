# The public names. lazy_loader reads this file, so each module is imported only on first use.
from .checks.diagnostics.diagnose import diagnose as diagnose
from .checks.diagnostics.summary import summary as summary
from .checks.misfit.scan import scan_misfit as scan_misfit
from .checks.pac_bayes.bounds import pac_bayes as pac_bayes
from .checks.predictive.loo_pit import loo_pit as loo_pit
from .checks.predictive.posterior_predictive import ppc as ppc
from .checks.predictive.prior_predictive import prior_check as prior_check
from .checks.sbc import sbc as sbc
from .checks.sensitivity.analysis import sensitivity as sensitivity
from .checks.sensitivity.tempering import temperature as temperature
from .comparison.compare import compare as compare
from .comparison.cross_validation.kfold import kfold as kfold
from .comparison.cross_validation.leave_future_out import leave_future_out as leave_future_out
from .comparison.cross_validation.loo import loo as loo
from .comparison.cross_validation.waic import waic as waic
from .comparison.evidence import bayes_factor as bayes_factor, evidence as evidence
from .distributions import (
    LKJ as LKJ,
    AdjacentCategory as AdjacentCategory,
    Bernoulli as Bernoulli,
    Beta as Beta,
    BetaBinomial as BetaBinomial,
    Binomial as Binomial,
    Categorical as Categorical,
    Cauchy as Cauchy,
    Censored as Censored,
    ComPoisson as ComPoisson,
    Constant as Constant,
    Cumulative as Cumulative,
    Dirichlet as Dirichlet,
    Distribution as Distribution,
    ExGaussian as ExGaussian,
    Exponential as Exponential,
    Flat as Flat,
    Gamma as Gamma,
    HalfCauchy as HalfCauchy,
    HalfNormal as HalfNormal,
    HalfStudentT as HalfStudentT,
    Hurdle as Hurdle,
    InverseGamma as InverseGamma,
    Laplace as Laplace,
    LKJCholesky as LKJCholesky,
    Logistic as Logistic,
    LogLogistic as LogLogistic,
    LogNormal as LogNormal,
    Mixture as Mixture,
    Multinomial as Multinomial,
    MultivariateNormal as MultivariateNormal,
    MultivariateStudentT as MultivariateStudentT,
    NegativeBinomial as NegativeBinomial,
    Normal as Normal,
    Ordered as Ordered,
    OrderedBeta as OrderedBeta,
    OrderedLogistic as OrderedLogistic,
    Poisson as Poisson,
    Sequential as Sequential,
    SkewNormal as SkewNormal,
    StudentT as StudentT,
    SumToZero as SumToZero,
    Truncated as Truncated,
    Uniform as Uniform,
    Weibull as Weibull,
    ZeroInflated as ZeroInflated,
    ZeroOneInflated as ZeroOneInflated,
)
from .distributions.supports import Integers as Integers, Interval as Interval
from .effects.coefficients import (
    compute_ratios as compute_ratios,
    estimate_group_effects as estimate_group_effects,
)
from .effects.hypothesis import evaluate_hypothesis as evaluate_hypothesis
from .effects.icc import compute_icc as compute_icc
from .effects.questions import (
    estimate_contrasts as estimate_contrasts,
    estimate_means as estimate_means,
    estimate_slopes as estimate_slopes,
)
from .effects.r_squared import compute_r2 as compute_r2
from .effects.survival import estimate_survival as estimate_survival
from .errors import (
    BayesvetError as BayesvetError,
    BayesvetWarning as BayesvetWarning,
    DataError as DataError,
    FormulaError as FormulaError,
    InferenceError as InferenceError,
    LimitError as LimitError,
    ModelError as ModelError,
    OptionError as OptionError,
)
from .fits.fit import Fit as Fit
from .fits.io.load import load as load
from .formula.regression import regression as regression
from .graph.ops.functions import (
    cumsum as cumsum,
    log_softmax as log_softmax,
    logsumexp as logsumexp,
    softmax as softmax,
)
from .graph.ops.linalg import cholesky as cholesky, solve_triangular as solve_triangular
from .graph.ops.scan import scan as scan
from .graph.ops.structure import concatenate as concatenate, stack as stack
from .inference.mcmc.sampler import Interrupted as Interrupted
from .models.function import model as model
from .models.model import Model as Model
from .models.statements import (
    derived as derived,
    factor as factor,
    observe as observe,
    param as param,
)
from .report.improvement import improve_model as improve_model
from .report.report import vet as vet
from .results.finding import Finding as Finding
from .stats.convergence import ess as ess, mcse as mcse, rhat as rhat
from .tables.read import read_table as read_table
from .workflow.fitting import extend as extend, fit as fit, recover as recover

__version__: str
