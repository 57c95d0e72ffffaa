"""Rules 1: is the loss an artefact? Released, so neither their verdicts nor their questions may change."""
