//! What `<infiniband/verbs.h>` declares, as far as the device needs it.

#[macro_use]
pub mod layout;

mod attributes;
mod constants;
mod extended;
mod objects;
mod work;

// Under test each of these modules has a `LAYOUTS`, which is used only by its full path.
#[cfg_attr(test, allow(ambiguous_glob_reexports))]
pub use attributes::*;
pub use constants::*;
pub use extended::verbs_context;
pub use objects::*;
pub use work::*;

#[cfg(test)]
const HEADER: &str = "#include <infiniband/verbs.h>";

#[test]
fn every_layout_and_constant_is_that_of_the_systems_header() {
    let layouts = [attributes::LAYOUTS, objects::LAYOUTS, work::LAYOUTS].concat();
    layout::assert_matches_headers(HEADER, &layouts, constants::CONSTANTS);
}
