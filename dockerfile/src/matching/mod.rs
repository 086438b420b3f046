//! Docker has three dialects of wildcard: in ignore files, in `COPY`, and in `${V#pattern}`. Each
//! becomes the tokens of one matcher.

mod glob;
mod ignore;
mod pattern;
mod substring;
mod wildcard;

pub use ignore::Ignore;
pub use substring::Substring;
pub use wildcard::Wildcard;
