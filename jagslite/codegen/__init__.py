"""Code generation: from an expression graph to bytecode, and the interpreter that runs it."""
