"""A run, or a comparison, as one HTML file that has no script and fetches nothing."""

from torchrl_actprm.report.page import write_report

__all__ = ["write_report"]
