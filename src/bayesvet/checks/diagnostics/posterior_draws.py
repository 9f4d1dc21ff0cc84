"""The precondition of estimates that need draws from the exact posterior."""

from bayesvet.checks.diagnostics.diagnose import diagnose
from bayesvet.errors import InferenceError
from bayesvet.fits.fit import Fit
from bayesvet.results.remedy import SetOption


def require_posterior_draws(fit: Fit, purpose: str) -> None:
    """Raise `InferenceError` unless the draws come from the exact posterior, and pass their convergence diagnostics."""
    if fit.approximate:
        raise InferenceError(
            f"These draws come from an approximation ({fit.run.method}), and {purpose} needs the exact posterior.",
            SetOption("method", ("nuts",)),
        )
    if not (diagnosis := diagnose(fit)).ok:
        finding = next((x for x in diagnosis.findings if x.level == "fail"), diagnosis["rhat"])
        message = f"The fit fails its diagnosis, so it cannot give {purpose}. {finding.message}"
        raise InferenceError(message, *finding.remedies)
