"""The names that a user's function or distribution cannot have.

This list must not grow: programs may already define any other name, so a user's definition replaces
a built-in one that is not listed here.
"""

# With each distribution, the functions that `derive_functions` yields are reserved too.
_NAMES = """
    abs acos acosh arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh besselI
    besselJ besselK besselY c car.normal ceil ceiling cloglog cos cosh dbern dbeta dbetabin
    dbetabinom dbin dbinom dcat dchisq dchisqr ddexp ddirch ddirich det dexp df dflat dgamma
    dgampois dgen.gamma dggamma dhyper dim dinterval dlnorm dlogis dloglik dmnorm dmnorm.vcov
    dmstate dmt dmulti dmultinom dnbinom dnchisq dnchisqr dnegbin dnorm dnormmix dnt
    dordered.logit dordered.probit dpar dpick dpois dround drw1 dsample dscaled.gamma
    dscaled.wishart dsum dt dunif dweib dweibull dwish equals exp floor icloglog ifelse ilogit
    inprod interp.lin inverse inverse.chol inverse.lu length log logdet logfact loggam logit max
    mean mexp min order phi pow probit prod rank rank.average rep round sd sin sinh sort sqrt
    step sum t tan tanh trunc
"""
RESERVED_NAMES = frozenset(_NAMES.split())
