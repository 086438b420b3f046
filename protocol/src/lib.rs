//! DSec's wire types, framing and Rust client.
