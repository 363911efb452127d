//! The rank and world size that a launcher has left in the environment.

use std::env;
use std::str::FromStr;

use rucx_ucs::identity::LAUNCHERS;

use crate::{Rank, Result, Status};

/// The rank, and the size if the same launcher gives one.
pub(crate) fn place() -> Result<Option<(Rank, Option<usize>)>> {
    for (rank, sizes) in LAUNCHERS {
        if let Some(rank) = number(rank)? {
            let size = sizes.iter().find_map(|size| number(size).transpose()).transpose()?;
            return Ok(Some((Rank(rank), size)));
        }
    }
    Ok(None)
}

fn number<T: FromStr>(variable: &str) -> Result<Option<T>> {
    let Some(text) = env::var_os(variable).filter(|text| !text.is_empty()) else { return Ok(None) };
    let number = text.to_str().and_then(|text| text.trim().parse().ok());
    number
        .map(Some)
        .ok_or_else(|| Status::InvalidParam.because(format!("{variable} is {text:?}, which is no number")))
}
