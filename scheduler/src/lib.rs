//! DSec's scheduling policy, as pure functions.
