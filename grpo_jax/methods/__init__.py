"""The built-in estimators and optimizers, each written as a user writes theirs."""
