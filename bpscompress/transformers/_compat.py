"""All that this adapter uses of Transformers' private parts. It was run on Transformers 5.27.

The constants name methods of `Trainer` that are wrapped, each with the reason why no callback would
do. A release that lacks one is refused.
"""

from ._import import Trainer

# This follows each step and each epoch. It alone sees what all callbacks have decided.
AFTER_STEP = "_maybe_log_save_evaluate"

# Between this and the next callback, each worker judges by its own metrics whether to save.
EVALUATE = "_evaluate"

# `on_save` comes only after older checkpoints have been deleted and this one has been uploaded.
SAVE_OPTIMIZER = "_save_optimizer_and_scheduler"

# `on_train_end` comes only after the best model has been loaded, which local steps would change.
END = "_finalize_training"


def undo_preparation(trainer: Trainer) -> None:
    """`evaluate` marks the model as prepared, and a later `train` then builds no DDP around it."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    vars(model).pop("_is_accelerate_prepared", None)
    trainer.model_wrapped = trainer.model
