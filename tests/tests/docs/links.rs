//! The links between the manual's pages.

use std::fs;
use std::path::{Path, PathBuf};

use urxe_tests::repository;

use crate::markdown::Page;

fn pages_in(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let files = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|file| file.extension().is_some_and(|extension| extension == "md"))
}

/// Returns the targets of a page's links, except those on the web.
fn links(page: &Path) -> Vec<String> {
    let prose = Page::parse(&fs::read_to_string(page).unwrap()).prose.join("\n");
    let targets = prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
    targets.filter(|target| !target.contains("://")).map(String::from).collect()
}

/// Returns the anchors of a page's headings, as GitHub makes them.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |line: &str| {
        let heading = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase();
        Some(heading.replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', ""))
    };
    Page::parse(&fs::read_to_string(page).unwrap()).prose.into_iter().filter_map(anchor).collect()
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    target.exists() && (anchor.is_empty() || anchors(&target).iter().any(|known| known == anchor))
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let pages = pages_in(repository()).chain(pages_in(&repository().join("docs")));
    let all =
        Vec::from_iter(pages.flat_map(|page| links(&page).into_iter().map(move |to| (page.clone(), to))));
    assert!(all.len() > 50, "only {} links were found", all.len());
    let broken = Vec::from_iter(all.iter().filter(|(page, link)| !leads_somewhere(page, link)));
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_lists_every_page() {
    let listed =
        Vec::from_iter(links(&repository().join("README.md")).iter().map(|it| repository().join(it)));
    let missing = Vec::from_iter(pages_in(&repository().join("docs")).filter(|page| !listed.contains(page)));
    assert!(missing.is_empty(), "{missing:#?}");
}
