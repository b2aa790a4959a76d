module simple

go 1.19
