"""Text on its way in and out: templates, tokens, sampling options, grammars and the parsing of replies."""
