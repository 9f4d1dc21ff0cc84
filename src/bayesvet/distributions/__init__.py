"""Distribution families, their supports, and wrappers that derive new families."""

from bayesvet.distributions.base import Distribution
from bayesvet.distributions.bounded import Beta, Flat, Uniform
from bayesvet.distributions.categorical import Categorical, Multinomial
from bayesvet.distributions.com_poisson import ComPoisson
from bayesvet.distributions.constant import Constant
from bayesvet.distributions.correlations import LKJ, LKJCholesky
from bayesvet.distributions.counts import Bernoulli, BetaBinomial, Binomial, NegativeBinomial, Poisson
from bayesvet.distributions.mixtures import Mixture, ZeroInflated
from bayesvet.distributions.multivariate import Dirichlet, MultivariateNormal, Ordered, SumToZero
from bayesvet.distributions.multivariate_t import MultivariateStudentT
from bayesvet.distributions.ordinal import AdjacentCategory, Cumulative, OrderedLogistic, Sequential
from bayesvet.distributions.positive import (
    Exponential,
    Gamma,
    HalfCauchy,
    HalfNormal,
    HalfStudentT,
    InverseGamma,
    LogNormal,
    Weibull,
)
from bayesvet.distributions.real import Cauchy, Laplace, Logistic, Normal, StudentT
from bayesvet.distributions.skewed import ExGaussian, SkewNormal
from bayesvet.distributions.survival import LogLogistic
from bayesvet.distributions.truncated import Censored, Truncated
from bayesvet.distributions.two_part import Hurdle, OrderedBeta, ZeroOneInflated

__all__ = [
    "LKJ",
    "AdjacentCategory",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Censored",
    "ComPoisson",
    "Constant",
    "Cumulative",
    "Dirichlet",
    "Distribution",
    "ExGaussian",
    "Exponential",
    "Flat",
    "Gamma",
    "HalfCauchy",
    "HalfNormal",
    "HalfStudentT",
    "Hurdle",
    "InverseGamma",
    "LKJCholesky",
    "Laplace",
    "LogLogistic",
    "LogNormal",
    "Logistic",
    "Mixture",
    "Multinomial",
    "MultivariateNormal",
    "MultivariateStudentT",
    "NegativeBinomial",
    "Normal",
    "Ordered",
    "OrderedBeta",
    "OrderedLogistic",
    "Poisson",
    "Sequential",
    "SkewNormal",
    "StudentT",
    "SumToZero",
    "Truncated",
    "Uniform",
    "Weibull",
    "ZeroInflated",
    "ZeroOneInflated",
]
