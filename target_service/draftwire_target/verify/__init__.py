"""The verify step, and what each kind of item adds to it."""
