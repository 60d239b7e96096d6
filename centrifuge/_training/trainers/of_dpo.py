"""This is imported after TRL's DPO trainer."""

from centrifuge._training.trainers import precomputing

precomputing.wrap("trl.trainer.dpo_trainer")
