"""The one trainer, and what it needs: the step, the solver, the loader, logs and resume state."""
