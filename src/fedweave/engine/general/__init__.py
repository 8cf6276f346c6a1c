"""The general path: any model, loss and data set, through autograd."""
