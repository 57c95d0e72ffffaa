"""Rules 2 keep the repairs of rules 1, and add one for records."""

from splitaudit.judging.rules.v1 import repairs

FINETUNED = repairs.Repair("finetuned", (), "finetune", "training", 0.5, "a short fine-tune on retained data")
REPAIRS = {**repairs.REPAIRS, FINETUNED.name: FINETUNED}
