"""The parts of learning that know no algorithm."""
