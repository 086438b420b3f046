//! The DSec daemon.
