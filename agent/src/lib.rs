//! PID 1 of a DSec guest.
