# Writes the Stan program and data that brms generates: Rscript brms_program.R TABLE.csv ARGUMENTS OUTPUT.json
suppressMessages(library(brms))
arguments <- commandArgs(trailingOnly = TRUE)
table <- read.csv(arguments[1], stringsAsFactors = TRUE)
generate <- function(generator) eval(parse(text = sprintf("%s(%s, data = table)", generator, arguments[2])))
data <- lapply(unclass(generate("standata")), function(x) if (is.null(dim(x)) && length(x) == 1) jsonlite::unbox(c(x)) else unclass(x))
output <- list(program = jsonlite::unbox(as.character(generate("stancode"))), data = data)
jsonlite::write_json(output, arguments[3], digits = NA)
