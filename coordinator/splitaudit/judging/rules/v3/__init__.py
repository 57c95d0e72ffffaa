"""Rules 3 let only evidence give a pass. Behaviour can refute an erasure, but never establish one."""
