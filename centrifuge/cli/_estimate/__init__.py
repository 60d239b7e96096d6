"""`centrifuge estimate`: what training on a data file would save, from a model's config and tokenizer alone.

- `command`: its options, and what it prints.
- `drawing`: the records that stand for a large file, in each order.
- `samples`: a record's token ids, as TRL's trainers would make them.
- `counting`: the steps of an epoch, and the rows that training would compute in them.
"""
