"""The steps that users run: fitting, then every check, and the verdicts that follow."""
