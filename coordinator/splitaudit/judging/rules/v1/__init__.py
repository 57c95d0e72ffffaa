"""Rules 1 ask whether the data was only hidden. Neither their verdicts nor their questions may change."""
