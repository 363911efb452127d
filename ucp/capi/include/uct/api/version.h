/* The version of UCT's interface that rucx follows. It is that of UCP. */
#ifndef RUCX_UCT_VERSION_H
#define RUCX_UCT_VERSION_H

#define UCT_VERNO_MAJOR 1
#define UCT_VERNO_MINOR 22
#define UCT_VERNO_PATCH 0
#define UCT_VERNO_EXTRA ""
#define UCT_VERNO_STRING "1.22.0"

#define UCT_MAJOR_BIT 24ul
#define UCT_MINOR_BIT 16ul
#define UCT_VERSION(major, minor) ((major) << UCT_MAJOR_BIT | (minor) << UCT_MINOR_BIT)
#define UCT_API UCT_VERSION(UCT_VERNO_MAJOR, UCT_VERNO_MINOR)

#endif
