/* Cuts a compound question into the questions that it joins. English and Chinese. */
#ifndef UCM_ANSWERS_GUARDS_CLAUSES_H
#define UCM_ANSWERS_GUARDS_CLAUSES_H

#include "python_abi.h"

#define UCM_MAX_CLAUSES 4

#endif
