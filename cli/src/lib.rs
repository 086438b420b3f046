//! The dsec executable.
