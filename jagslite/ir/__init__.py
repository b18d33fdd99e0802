"""The intermediate representation: a hash-consed graph of scalar operations, and its algebra."""
