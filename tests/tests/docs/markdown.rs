//! Splits a page of the manual into prose and fenced code.

pub struct Page<'a> {
    pub prose: Vec<&'a str>,
    pub blocks: Vec<Block<'a>>,
}

pub struct Block<'a> {
    pub language: &'a str,
    pub lines: Vec<&'a str>,
}

impl<'a> Page<'a> {
    pub fn parse(text: &'a str) -> Self {
        let mut page = Self { prose: Vec::new(), blocks: Vec::new() };
        let mut lines = text.lines();
        while let Some(line) = lines.next() {
            if let Some(language) = line.strip_prefix("```") {
                let lines = lines.by_ref().take_while(|&line| line != "```").collect();
                page.blocks.push(Block { language, lines });
            } else {
                page.prose.push(line);
            }
        }
        page
    }
}
