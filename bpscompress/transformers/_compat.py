"""The private methods of `Trainer` that this adapter wraps, each with the reason why no callback
would do. A release that lacks one is refused. It was run on Transformers 5.27."""

# This follows each step and each epoch. It alone sees what all callbacks have decided.
AFTER_STEP = "_maybe_log_save_evaluate"

# Between this and the next callback, each worker judges by its own metrics whether to save.
EVALUATE = "_evaluate"

# `on_save` comes only after older checkpoints have been deleted and this one has been uploaded.
SAVE_OPTIMIZER = "_save_optimizer_and_scheduler"

# `on_train_end` comes only after the best model has been loaded, which local steps would change.
END = "_finalize_training"
