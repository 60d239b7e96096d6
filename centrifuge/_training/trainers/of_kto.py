"""This is imported after TRL's KTO trainer."""

from centrifuge._training.trainers import precomputing

precomputing.wrap("trl.trainer.kto_trainer")
