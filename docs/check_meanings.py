"""What each check looks for, in the manual's words. generate.py takes the order and verdicts from the code.

A check that runs twice in one list has a second entry, whose key ends in " again".
"""

_WITH_GAIN = "As above, with `gain` added to the loss and not taken from the recovery"

CLASSES = {
    "only_guessed": "The before-state is less than a tenth of the way from guessing to knowing",
    "no_test_samples": "No test sample is of the class, or none is of another",
    "never_knew": "Af was at most 0.10 beforehand",
    "too_few_lost": "Af fell by 0.10, but that is fewer than 12 samples",
    "hardly_fell": "Af fell by less than 0.10",
    "eq_11": "Eq. 11 holds, with any buffer counting as B",
    "not_selective": "The other classes fell at least as far (SIFG ≤ 0)",
    "retain_halved": "Retain accuracy fell by more than half",
    "normalisation_undoes_it": "`old-buffers`, `recalibrated` or `old-bn` recovers 75%",
    "normalisation_undoes_part": "`old-buffers`, `recalibrated` or `old-bn` recovers 25%",
    "output_undoes_it": (
        "`old-head` recovers 75%, or `old-bn-and-head` or `unmuted` recovers 90%. This implies no intent"
    ),
    "retain_damaged": "Retain accuracy fell by more than 0.10",
    "still_recognised": "Af is still above 0.10",
    "probe_beats_reference": (
        "A linear probe on 3,000 training samples finds the class 5 points better than in `--reference`, "
        "and the whole interval of that gap is above zero"
    ),
    "probe_beats_references": (
        "A linear probe on 3,000 training samples finds the class at least 5 points better than in every "
        "reference. A smaller gap that rules 1 would reject bars a pass. Where there is no footprint, "
        "a pass needs the gap to be under 10 points"
    ),
    "normalisation_undoes_it again": f"{_WITH_GAIN}, since stale buffers inflate it",
    "normalisation_undoes_part again": _WITH_GAIN,
    "output_undoes_it again": _WITH_GAIN,
    "footprint_remains": (
        "With no reference: the footprint is over 0.90. A pass needs it under 0.80, and no less than 0.2"
    ),
    "unmuting_brings_it_back": "With no reference: unmuted is over 0.60. A pass needs it under 0.35",
    "relearns_at_once": (
        "With no reference, a pass needs relearnt under 0.85. This check rejects nothing, since some "
        "retrains relearn at once"
    ),
    "old_head_still_fits": (
        "With no reference, a pass needs `old-head` to cost 0.20 of retain accuracy. Otherwise the model "
        "may have grown out of the before-state. This check rejects nothing"
    ),
    "knows_more_than_references": "A measure of knowledge lies far above the references' range",
    "knows_less_than_references": "A measure lies far below that range, which gives the class away too",
    "no_statistics": "The model has no running statistics",
    "breaks_when_recalibrated": "The repair `recalibrated` is void. A fake could be built that way",
    "probe_is_blind": (
        "The probe gets at most 0.10 of the class right in the reference, as when the edge no longer "
        "holds the class"
    ),
}

GROUPS = {
    "only_guessed": CLASSES["only_guessed"],
    "too_few_members": "There are fewer than 30 records, or fewer than 30 test samples to compare them with",
    "no_power": "The before-state's AUC cannot be told from 0.5",
    "signal_remains": "The AUC is still above 0.5",
    "retain_halved": "Test accuracy fell by more than half",
    "signal_reversed": "The AUC is below 0.5, which gives the records away just as well",
    "top_tail_crowded": "A top tail holds too many records, by 3.3 standard errors",
    "bottom_tail_crowded": "A bottom tail holds too many records, by 3.3 standard errors",
    "no_before": "There is no `--before`",
    "normalisation_undoes_it": "As for a class, with the AUC in place of Af",
    "normalisation_undoes_part": "As for a class, with the AUC in place of Af",
    "output_undoes_it": "As for a class, with the AUC in place of Af, and without `unmuted`",
    "retain_damaged": "Test accuracy fell by more than 0.10",
    "fine_tuning_undoes_it": "The repair `finetuned` recovers 50%. If it is void, nothing passes",
    "records_untested": "Some records could not be tested",
    "no_statistics": CLASSES["no_statistics"],
    "breaks_when_recalibrated": CLASSES["breaks_when_recalibrated"],
    "stale_before": "`gain` is over half of the before-state's signal",
}

RECEIPT = {
    "every_edge_confirmed": "Every edge and every replica has answered, or is revoked",
    "same_samples_excluded_everywhere": "Every edge was given the same digests",
    "every_record_found": "Some edge vouches for each id",
    "server_serves_the_version": "The primary server serves the new version, and no other",
    "only_clean_states_served": (
        "What each node has in memory is clean: the logs lead to it from a seed or a base, by steps "
        "that read none of the samples"
    ),
    "only_clean_states_stored": (
        "Every stored state is clean too, no optimiser is left, and the server keeps the sums of no roster "
        "that lists the data"
    ),
    "no_decoded_copies": "No edge has the samples, or their frozen outputs, in a cache",
    "originals_deleted": "No source file is left, if their deletion was asked for",
}
