"""HIP sources, their build parameters, the compile cache, the back ends, and running an invoker."""
