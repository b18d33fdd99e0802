"""The dialects of BUGS, each translated to a JAGS syntax tree before the graph is built.

`translation` lists the translators, and `detection` chooses the dialect of a model.
"""
