"""JAGS's command scripts, monitors and CODA files."""
