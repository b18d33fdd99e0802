"""The argument names of NIMBLE's distributions and functions, and their meanings in JAGS."""

from typing import NamedTuple


class Signature(NamedTuple):
    """How a call is read.

    `parameters` are the names in positional order, each with an optional `=default`. `forms` maps
    each valid combination of them to the equivalent JAGS expression.
    """

    parameters: tuple[str, ...]
    forms: dict[str, str]


def _declare(parameters: str, forms: dict[str, str] | str) -> Signature:
    """Return a signature. A single form takes all the `parameters`, which spaces separate."""
    names = " ".join(parameter.partition("=")[0] for parameter in parameters.split())
    return Signature(tuple(parameters.split()), {names: forms} if isinstance(forms, str) else forms)


_CHOLESKY_PRODUCT = "t(triu(cholesky)) %*% triu(cholesky)"
_BETA_SIZE = "(mean * (1 - mean) * pow.scale(sd, -2) - 1)"


def _format_matrix(flag: str) -> str:
    """Return the matrix of which `cholesky` is the factor if `flag` is true, else its inverse."""
    return f"ifelse({flag}, {_CHOLESKY_PRODUCT}, inverse({_CHOLESKY_PRODUCT}))"


DISTRIBUTIONS = {
    "dbern": _declare("prob", "dbern(prob)"),
    "dbeta": _declare("shape1 shape2 mean sd", {
        "shape1 shape2": "dbeta(shape1, shape2)",
        "mean sd": f"dbeta(pow.scale(mean, 1) * {_BETA_SIZE}, (1 - mean) * {_BETA_SIZE})",
    }),
    "dbin": _declare("prob size", "dbin(prob, size)"),
    "dcar_normal": _declare("adj weights=rep(1,length(adj)) num tau c=-1 zero_mean=0",
        "dcar_normal(adj, weights, num, tau, c, zero_mean)"),
    "dcar_proper": _declare("mu C=rep(1/num,num) adj num M=1/num tau gamma",
        "car.proper(mu, C, adj, num, M, tau, gamma)"),
    "dcat": _declare("prob", "dcat(prob)"),
    "dchisq": _declare("df", "dchisqr(df)"),
    "dconstraint": _declare("cond", "dconstraint(cond)"),
    "dCRP": _declare("conc size", "dCRP(conc, size)"),
    "ddexp": _declare("location rate scale var", {
        "location rate": "ddexp(location, rate)",
        "location scale": "ddexp(location, pow.scale(scale, -1))",
        "location var": "ddexp(location, sqrt(2) * pow.scale(var, -0.5))",
    }),
    "ddirch": _declare("alpha", "ddirch(alpha)"),
    "dexp": _declare("rate scale", {"rate": "dexp(rate)", "scale": "dexp(pow.scale(scale, -1))"}),
    "dgamma": _declare("shape rate scale mean sd", {
        "shape rate": "dgamma(shape, rate)",
        "shape scale": "dgamma(shape, pow.scale(scale, -1))",
        "mean sd": "dgamma(mean^2 * pow.scale(sd, -2), mean * pow.scale(sd, -2))",
    }),
    "dinterval": _declare("t c", "dinterval(t, c)"),
    "dinvgamma": _declare("shape scale rate", {
        "shape scale": "dinvgamma(shape, scale)",
        "shape rate": "dinvgamma(shape, pow.scale(rate, -1))",
    }),
    "dinvwish": _declare("S df R cholesky scale_param", {
        "S df": "dinvwish(S, df)",
        "R df": "dinvwish(inverse(R), df)",
        "cholesky df scale_param": f"dinvwish({_format_matrix('scale_param')}, df)",
    }),
    "dlkj_corr_cholesky": _declare("eta p", "dlkj_corr_cholesky(eta, p)"),
    "dlnorm": _declare("meanlog taulog sdlog varlog", {
        "meanlog taulog": "dlnorm(meanlog, taulog)",
        "meanlog sdlog": "dlnorm(meanlog, pow.scale(sdlog, -2))",
        "meanlog varlog": "dlnorm(meanlog, pow.scale(varlog, -1))",
    }),
    "dlogis": _declare("location rate scale", {
        "location rate": "dlogis(location, rate)",
        "location scale": "dlogis(location, pow.scale(scale, -1))",
    }),
    "dmnorm": _declare("mean prec cov cholesky prec_param", {
        "mean prec": "dmnorm(mean, prec)",
        "mean cov": "dmnorm.vcov(mean, cov)",
        "mean cholesky prec_param": f"dmnorm(mean, {_format_matrix('prec_param')})",
    }),
    "dmulti": _declare("prob size", "dmulti(prob, size)"),
    "dmvt": _declare("mu prec df scale cholesky prec_param", {
        "mu prec df": "dmt(mu, prec, df)",
        "mu scale df": "dmt(mu, inverse(scale), df)",
        "mu cholesky df prec_param": f"dmt(mu, {_format_matrix('prec_param')}, df)",
    }),
    "dnegbin": _declare("prob size", "dnegbin(prob, size)"),
    "dnorm": _declare("mean tau sd var", {
        "mean tau": "dnorm(mean, tau)",
        "mean sd": "dnorm(mean, pow.scale(sd, -2))",
        "mean var": "dnorm(mean, pow.scale(var, -1))",
    }),
    "dpois": _declare("lambda", "dpois(lambda)"),
    "dt": _declare("mu tau df sigma sigma2", {
        "mu tau df": "dt(mu, tau, df)",
        "mu sigma df": "dt(mu, pow.scale(sigma, -2), df)",
        "mu sigma2 df": "dt(mu, pow.scale(sigma2, -1), df)",
    }),
    "dunif": _declare("min max", "dunif(min, max)"),
    "dweib": _declare("shape lambda scale rate", {
        "shape lambda": "dweib(shape, lambda)",
        "shape scale": "dweib(shape, pow.scale(scale, -shape))",
        "shape rate": "dweib(shape, pow.scale(rate, shape))",
    }),
    "dwish": _declare("R df S cholesky scale_param", {
        "R df": "dwish(R, df)",
        "S df": "dwish(inverse(S), df)",
        "cholesky df scale_param": f"dwish({_format_matrix('!scale_param')}, df)",
    }),
}  # fmt: skip
"""What follows `~`. Unnamed arguments have the order of BUGS."""

DISTRIBUTION_ALIASES = {
    "dbinom": "dbin",
    "dchisqr": "dchisq",
    "ddirich": "ddirch",
    "dinvwishart": "dinvwish",
    "dlaplace": "ddexp",
    "dmultinom": "dmulti",
    "dnbinom": "dnegbin",
    "dweibull": "dweib",
    "dwishart": "dwish",
}


def _declare_family(distribution: str, parameters: str) -> Signature:
    """Return the forms of `distribution` that need only `parameters`, which are in R's order."""
    names = {parameter.partition("=")[0] for parameter in parameters.split()}
    forms = DISTRIBUTIONS[distribution].forms
    return _declare(parameters, {k: v for k, v in forms.items() if names.issuperset(k.split())})


FAMILIES = {
    "beta": _declare_family("dbeta", "shape1 shape2"),
    "binom": _declare_family("dbin", "size prob"),
    "cat": _declare_family("dcat", "prob"),
    "chisq": _declare_family("dchisq", "df"),
    "dexp": _declare_family("ddexp", "location=0 scale=1 rate"),
    "dirch": _declare_family("ddirch", "alpha"),
    "exp": _declare_family("dexp", "rate=1"),
    "exp_nimble": _declare_family("dexp", "rate=1 scale"),
    "gamma": _declare_family("dgamma", "shape rate=1 scale"),
    "invgamma": _declare_family("dinvgamma", "shape scale=1 rate"),
    "invwish_chol": _declare_family("dinvwish", "cholesky df scale_param=1"),
    "lnorm": _declare_family("dlnorm", "meanlog=0 sdlog=1"),
    "logis": _declare_family("dlogis", "location=0 scale=1"),
    "mnorm_chol": _declare_family("dmnorm", "mean cholesky prec_param=1"),
    "multi": _declare_family("dmulti", "size prob"),
    "mvt_chol": _declare_family("dmvt", "mu cholesky df prec_param=1"),
    "nbinom": _declare_family("dnegbin", "size prob"),
    "norm": _declare_family("dnorm", "mean=0 sd=1"),
    "pois": _declare_family("dpois", "lambda"),
    "t": _declare("df", "dt(0, 1, df)"),
    "t_nonstandard": _declare_family("dt", "df=1 mu=0 sigma=1"),
    "unif": _declare_family("dunif", "min=0 max=1"),
    "weibull": _declare_family("dweib", "shape scale=1"),
    "wish_chol": _declare_family("dwish", "cholesky df scale_param=1"),
}
"""The parameters of `dfoo`, `pfoo` and `qfoo` in an expression, where they are as in R."""

FAMILIES_UNLIKE_JAGS = frozenset(["dexp", "lnorm", "logis", "norm", "t"])
"""Those whose functions JAGS has too, with other parameters."""

FUNCTIONS = {
    "asCol": _declare("x", "c(x)"),
    "asRow": _declare("x", "t(c(x))"),
    "backsolve": _declare("r x", "inverse.lu(triu(r)) %*% x"),
    "besselK": _declare("x nu expon.scaled=0", "besselK(x, nu, expon.scaled)"),
    "cube": _declare("x", "x^3"),
    "expAv": _declare("A v", "mexp(A) %*% v"),
    "expm": _declare("A", "mexp(A)"),
    "factorial": _declare("x", "exp(logfact(x))"),
    "forwardsolve": _declare("l x", "inverse.lu(tril(l)) %*% x"),
    "gamma": _declare("x", "exp(loggam(x))"),
    "iprobit": _declare("x", "phi(x)"),
    "lfactorial": _declare("x", "logfact(x)"),
    "lgamma": _declare("x", "loggam(x)"),
    "nimEquals": _declare("x1 x2", "equals(x1, x2)"),
    "nimStep": _declare("x", "step(x)"),
    "pow_int": _declare("a b", "a^b"),
    "rep": _declare("x times=1 length.out each=1", {
        "x times": "rep(x, times)",
        "x times each": "rep(rep(x, rep(each, length(x))), times)",
        "x length.out": "subscript(x, 0:(length.out - 1) %% length(x) + 1)",
    }),
    "seq": _declare("from=1 to by=1 length.out", {
        "from to by": "from + by * 0:floor((to - from) / by + 1e-10)",
        "from to length.out": "from + (to - from) * 0:(length.out - 1) / max(length.out - 1, 1)",
        "from by length.out": "from + by * 0:(length.out - 1)",
    }),
    "solve": _declare("a b", {"a": "inverse.lu(a)", "a b": "inverse.lu(a) %*% b"}),
    "var": _declare("x", "sd(x)^2"),
}  # fmt: skip
"""Functions that are other functions of JAGS under another name, or with other arguments."""
