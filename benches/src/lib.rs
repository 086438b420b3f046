//! DSec's benchmarks, beside their peers.
